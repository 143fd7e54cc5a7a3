"""This package renders conversations with a chat template, and finds the text to train on.

    template = ChatTemplate(tokenizer)
    masked = template.whole(Conversation(messages, trained=(1, 3)), counts)
    replies = [masked.text[start:end] for start, end in masked.spans]

No template is special-cased. Each one's behaviour is detected with short probe conversations.
"""

from dstrain.data.chat.conversation import Conversation, Message, shared_length
from dstrain.data.chat.template import ChatTemplate, Masked

__all__ = ["ChatTemplate", "Conversation", "Masked", "Message", "shared_length"]
