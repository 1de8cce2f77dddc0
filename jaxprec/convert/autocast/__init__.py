"""Any JAX function under a policy.

`provenance` says where each value of the traced program comes from, `roles` what each matmul is
for, and `fp32` what must stay wide. `plan` turns those into dtypes, and `caster` runs them.
"""

from jaxprec.convert.autocast.report import Report as Report
from jaxprec.convert.autocast.roles import Site as Site
from jaxprec.convert.autocast.transform import autocast as autocast
