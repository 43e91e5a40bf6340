import pickle

import pytest

from forebay.svm._records import _FIELDS, History, RecordStore


@pytest.mark.parametrize("memory", [0, 30_000, 1 << 20])
def test_a_history_that_returns_from_another_process_keeps_every_round(memory):
    records = [dict.fromkeys(_FIELDS, number) for number in range(1000)]
    history = History(pickle.loads(pickle.dumps(RecordStore(memory))))
    for record in records:
        history.append(record)
    history.end_page()
    copy = pickle.loads(pickle.dumps(history))
    assert list(copy) == list(history) == records
    assert (len(copy), copy.last) == (1000, records[-1])
