"""Makes attn_implementation="attnd" known to transformers."""

import functools
from collections.abc import Collection

import transformers

from attnd import Client, Local
from attnd._errors import invalid
from attnd.torch._calls import unsupported
from attnd.torch._default_client import check_client
from attnd.transformers import _operator
from attnd.transformers._attention import IRRELEVANT, attend
from attnd.transformers._mask import make_mask
from attnd.transformers._models import watch_models


def register(client: Client | Local | None = None, *, ignore: Collection[str] = ()) -> None:
    """Registers attnd before a model is loaded. A later call takes over, for loaded models too.

    Args:
        client: A Client or a Local. Defaults to that of attnd.torch: set_client(), or else
            ATTND_SERVER.
        ignore: Keywords that a model passes to its attention function and that don't bear on the
            result. Any other that attnd doesn't know raises.
    """
    release = [int(part) for part in transformers.__version__.split(".")[:2]]
    if release < [5, 4]:  # Mask functions had other arguments.
        raise unsupported("transformers.__version__", transformers.__version__, "5.4 or later")
    check_client(client)
    if isinstance(ignore, str):
        raise invalid("ignore", repr(ignore), "a list of names")
    _operator.registered_client = client
    function = functools.partial(attend, IRRELEVANT.union(ignore))
    transformers.AttentionInterface.register("attnd", function)
    transformers.AttentionMaskInterface.register("attnd", make_mask)
    watch_models()
