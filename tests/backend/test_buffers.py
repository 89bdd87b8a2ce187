from slotwise.backend.buffers import allocate


def test_a_buffer_has_its_size_and_is_never_handed_out_twice():
    sizes = [2**23, 2**23, 5, 2**23 + 1, 2**23, 2**23]
    buffers = [allocate(size) for size in sizes]
    for mark, buffer in enumerate(buffers):
        buffer[:] = mark
    assert [(len(each), each[-1]) for each in buffers] == list(zip(sizes, range(6), strict=True))


def test_pages_are_used_again_but_not_while_a_slice_holds_them():
    size = 2**23 + 77
    allocate(size)
    piece = allocate(size)[:8]
    address = piece.ctypes.data
    others = [allocate(size) for _ in range(3)]
    assert address not in [each.ctypes.data for each in others]
    del piece
    assert allocate(size).ctypes.data == address
