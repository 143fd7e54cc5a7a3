"""Conversations as a model's chat template writes them, and which of that text is trained.

    template = ChatTemplate(tokenizer)
    masked = template.whole(Conversation(messages, trained=(1, 3)), counts)
    replies = [masked.text[start:end] for start, end in masked.spans]

No template is known by name. Each is asked how it behaves, with a few short probe conversations.
"""

from dstrain.data.chat.conversation import Conversation, Message, shared_length
from dstrain.data.chat.template import ChatTemplate, Masked

__all__ = ["ChatTemplate", "Conversation", "Masked", "Message", "shared_length"]
