from jaxprec.data.tokenizers import *  # noqa: F403
