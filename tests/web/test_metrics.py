from slotwise.web.metrics import RecentSpeed


def test_a_lone_scraper_gets_the_speed_since_its_last_scrape():
    speed = RecentSpeed()
    totals = [(100, 1.0), (400, 2.0), (400, 2.0)]
    assert [speed.read(*each, now=100 + 15 * i) for i, each in enumerate(totals)] == [100, 300, 0]


def test_a_second_reader_does_not_empty_the_window():
    speed = RecentSpeed()
    speed.read(100, 1.0, now=100)
    assert speed.read(400, 2.0, now=114) == speed.read(400, 2.0, now=115) == 300
