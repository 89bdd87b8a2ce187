"""What passes between the web process and the worker: length-prefixed MessagePack."""

from msgspec import Struct

from slotwise.chat.reply import ReplySpec
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options, Sampling


class Job(Struct, frozen=True):
    """One reply to generate."""

    prompt: Prompt
    sampling: Sampling = Sampling()
    options: Options = Options()
    reply: ReplySpec = ReplySpec()
