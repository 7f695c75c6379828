"""Whether bytes are one whole MessagePack value. Decoding could import classes that they name."""

_MAPS, _ARRAYS = {0xDE: 2, 0xDF: 4}, {0xDC: 2, 0xDD: 4}  # tag -> width of the length
_STRINGS = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_WIDTHS = _MAPS | _ARRAYS | _STRINGS | _EXTENSIONS
# Numbers, then fixed extensions with their type byte.
_SIZES = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), strict=True))
_NEVER_USED = 0xC1


def is_whole_map(data: bytes) -> bool:
    return is_whole_value(data) and (0x80 <= data[0] < 0x90 or data[0] in _MAPS)


def is_whole_value(data: bytes) -> bool:
    at, due = 0, 1
    while due and at < len(data):
        tag = data[at]
        at, due = at + 1, due - 1
        if 0xA0 <= tag < 0xC0:
            at += tag & 0x1F
        elif 0x80 <= tag < 0xA0:
            due += (tag & 0x0F) * (2 if tag < 0x90 else 1)
        elif width := _WIDTHS.get(tag):
            length = int.from_bytes(data[at : at + width])
            at += width
            if tag in _MAPS or tag in _ARRAYS:
                due += length * (2 if tag in _MAPS else 1)
            else:
                at += length + (tag in _EXTENSIONS)
        elif tag == _NEVER_USED:
            return False
        else:
            at += _SIZES.get(tag, 0)
    return not due and at == len(data)
