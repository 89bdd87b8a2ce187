import pytest

from slotwise.engine.process import environment


@pytest.mark.parametrize("own", ["glibc.pthread.rseq=0", "glibc.malloc.hugetlb=0"])
def test_a_users_tunables_follow_ours(own):
    assert environment({"GLIBC_TUNABLES": own})["GLIBC_TUNABLES"] == f"glibc.malloc.hugetlb=1:{own}"


def test_the_rest_of_the_environment_is_the_users():
    own = {"OPENBLAS_NUM_THREADS": "4", "HOME": "/home/me"}
    assert environment(own) == own | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
