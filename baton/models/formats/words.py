"""Take codes of four bits out of the words and bytes in which checkpoints pack them."""

import numpy as np

PER_WORD = 8  # codes in an int32
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the features in a word, from its lowest bits up
_TILE = 128  # rows that are handled at a time, so that the temporary arrays stay in the processor's cache


def words_of(codes: slice) -> slice:
    """Return the words that hold these codes. Codes 10 up to 20 lie in words 1 up to 3."""
    return slice(codes.start // PER_WORD, -(-codes.stop // PER_WORD))


def within_words(codes: slice) -> slice:
    """Return the places of these codes among those of `words_of` them. Codes 10 up to 20 are at 2 up to 12."""
    first = codes.start % PER_WORD
    return slice(first, first + codes.stop - codes.start)


def transposed(words: np.ndarray) -> np.ndarray:
    """Copy a matrix into its transpose, a tile at a time. NumPy's own copy would miss the cache with every word."""
    result = np.empty(words.shape[::-1], words.dtype)
    for row in range(0, words.shape[0], _TILE):
        for column in range(0, words.shape[1], _TILE):
            tile = words[row : row + _TILE, column : column + _TILE].copy()
            result[column : column + _TILE, row : row + _TILE] = tile.T
    return result


def unpack(words: np.ndarray, chosen: slice) -> np.ndarray:
    """Return the `chosen` codes of each row of words."""
    return unpack_words(words[:, words_of(chosen)])[:, within_words(chosen)]


def unpack_bytes(pairs: np.ndarray, chosen: slice) -> np.ndarray:
    """Return the `chosen` codes of each row of bytes. A byte's first code is in its low bits."""
    return unpack(np.ascontiguousarray(pairs).view(np.int32), chosen)


def unpack_words(words: np.ndarray) -> np.ndarray:
    """Turn each word into eight bytes of one code each. A word's first code is in its lowest bits."""
    pairs = np.empty((len(words), words.shape[1] * PER_WORD // 2), "<u2")
    for row in range(0, len(words), _TILE):
        part = pairs[row : row + _TILE]
        part[:] = np.ascontiguousarray(words[row : row + _TILE]).view(np.uint8)
        part |= part << 4
        part &= 0x0F0F
    return pairs.view(np.uint8)


def unpack_features(words: np.ndarray, chosen: slice) -> np.ndarray:
    """Turn each row of AWQ's words into eight rows of codes. The words are `words_of` the `chosen` features."""
    codes = np.empty((len(words), PER_WORD, words.shape[1]), np.uint8)
    step = _TILE // PER_WORD
    for row in range(0, len(words), step):
        for place, feature in enumerate(_AWQ_ORDER):
            codes[row : row + step, feature] = words[row : row + step] >> 4 * place  # which keeps the lowest byte
        codes[row : row + step] &= 0xF
    return codes.reshape(-1, words.shape[1])[within_words(chosen)]
