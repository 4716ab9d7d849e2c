import pytest

from tests.diagnose.cases import CASES, outcome


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_named_with_its_code_and_advice(name):
    case, report = CASES[name], outcome(name, fixed=False)
    found = [each for each in report["findings"] if each["kind"] == case.kind]
    found = report["stragglers"] if case.kind == "straggler" else found
    assert [each["phase"] for each in found] == [case.phase], report["verdict"]
    assert case.advice in found[0]["advice"]
    if case.function:
        assert found[0]["code"][0]["function"] == case.function, found[0]["code"]
