from slotwise.core.image_tokens import Positions, edge, tile_edges, tile_ids

# Text, a tile of 3 x 2 cells, a tile of 2 x 2 right behind it, and text.
TOKENS = [7, 7, *tile_ids(b"a", 6, 3), *tile_ids(b"b", 4, 2), 7]


def test_an_offset_inside_a_tile_counts_as_its_start():
    assert [edge(TOKENS, at) for at in range(14)] == [0, 1, *[2] * 6, *[8] * 4, 12, 13]
    assert tile_edges(TOKENS) == [2, 8, 12]


def test_text_goes_on_after_the_positions_that_the_tiles_take():
    positions = Positions(TOKENS)
    assert [positions.at(at) for at in range(16)] == [0, 1, *[2] * 6, *[5] * 4, 7, 8, 9, 10]


def test_each_cell_is_negative_and_tells_images_apart():
    first, second = tile_ids(b"a", 500, 25), tile_ids(b"b", 500, 25)
    assert max(first) < 0 and not set(first) & set(second)
