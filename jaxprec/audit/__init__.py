"""Find precision bugs in any JAX program."""

from jaxprec.audit.checker import check
from jaxprec.audit.report import Finding, Report

__all__ = ["Finding", "Report", "check"]
