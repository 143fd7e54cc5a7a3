"""The ways in which a disk, a copy or an editor damages a file."""

KINDS = ("cut", "zeroed", "flipped", "removed", "junk")
_JUNK = (b"junk", b"[]", b"7", b"null", b'{"step": "x"}', b'{"step": 1, "loss": "x"}', b"\xff\xfe")


def inflict(kind, file, draw):
    """Change the file in place, so that every hard link to it is damaged too."""
    content = bytearray(file.read_bytes())
    start = draw.randrange(len(content)) if content else 0
    if kind == "removed":
        file.unlink()
        return
    if kind == "cut":
        del content[start:]
    elif kind == "zeroed":
        end = min(len(content), start + draw.choice([16, 512, len(content)]))
        content[start:end] = bytes(end - start)
    elif kind == "flipped" and content:
        content[start] ^= 1 << draw.randrange(8)
    else:
        line_start = content.rfind(b"\n", 0, draw.choice([start, len(content)])) + 1
        content[line_start:line_start] = draw.choice(_JUNK) + b"\n"
    file.write_bytes(content)
