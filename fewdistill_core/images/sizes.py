"""The size of a network's input."""

Size = int | list[int]  # a square's side, or the height and the width
Sides = tuple[int, int]


def sides(size: Size | Sides) -> Sides:
    """The height and the width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def side_of(size: Size) -> int:
    """Of a square with the same area."""
    height, width = sides(size)
    return round((height * width) ** 0.5)


def size_in_words(size: Size) -> str:
    return f"{size} px" if isinstance(size, int) else f"{size[1]} x {size[0]} px"


def images_at_once(size: Size, most: int = 32) -> int:
    """Large images come in small batches, which bounds the memory and is no slower."""
    return max(1, min(most, round(32 * (224 / side_of(size)) ** 4)))
