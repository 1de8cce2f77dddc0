"""Find precision bugs in any JAX program."""

from jaxprec.audit.checker import check
from jaxprec.audit.mending import Mended, mend
from jaxprec.audit.report import Finding, Report

__all__ = ["Finding", "Mended", "Report", "check", "mend"]
