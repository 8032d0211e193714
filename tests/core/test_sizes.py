import pytest

from retape import RetapeError
from retape._core.sizes import format_size, parse_size, size_at_least


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("2GiB", 2**31),
        ("1.5 gb", 1_500_000_000),
        ("512M", 512_000_000),
        ("512Mi", 2**29),
        (" .5 KiB ", 512),
        ("1TB", 10**12),
        ("100 bytes", 100),
        ("1_000", 1000),
        ("1e3B", 1000),
        (4096, 4096),
        (2e9, 2 * 10**9),
        (1e16, 10**16),
        (0, 0),
    ],
)
def test_sizes_as_people_type_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (-1, "negative"),
        ("-2GiB", "negative"),
        ("1,500MB", r'ambiguous.*"1500MB" or "1\.500MB"'),
        (0.5, "fraction"),
        ("0.5", "fraction"),
        (1.0, "fraction"),
        (1e-7, "fraction"),
        ("50%", "fraction"),
        *((size, "not a size") for size in ("", "GiB", "2 GiBs", "lots", None, True, [1])),
        *((size, "not a size") for size in (float("nan"), float("inf"), "1e999")),
    ],
)
def test_a_bad_size_names_the_cause(size, cause):
    with pytest.raises(RetapeError, match=f"The budget .*{cause}"):
        parse_size(size, "budget")


def test_format_size():
    sizes = [0, 1023, 1536, 2**20, 3 * 2**30]
    assert [*map(format_size, sizes)] == ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "3.0 GiB"]


@pytest.mark.parametrize("nbytes", [0, 1, 10239, 10241, 10 * 2**20 - 1, 10 * 2**20 + 1, 10**12])
def test_a_suggested_size_is_enough_and_close(nbytes):
    assert nbytes <= parse_size(size_at_least(nbytes)) <= nbytes * 1.1
