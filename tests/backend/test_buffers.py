from slotwise.backend.buffers import allocate, expect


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


def test_odd_sizes_do_not_displace_the_pages_of_one_that_recurs():
    size = 2**22 + 99
    expect(size)
    address = (kept := allocate(size)).ctypes.data
    odd = [allocate(2**24 + extra) for extra in range(1, 6)]
    del kept
    assert allocate(size).ctypes.data == address
    assert [len(each) - 2**24 for each in odd] == [1, 2, 3, 4, 5]


def test_an_odd_size_is_cut_from_a_spare_and_keeps_no_more_than_it_needs():
    expect(2**23)
    odd = allocate(2**23 - 1234)
    odd[:] = 7
    allocate(2**23)[:] = 8
    assert (odd.base, odd.nbytes, odd.max()) == (None, 2**23 - 1234, 7)
