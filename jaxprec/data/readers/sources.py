from jaxprec.data.readers.paths import Format as Format
from jaxprec.data.readers.paths import find_files as find_files
