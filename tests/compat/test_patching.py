import pytest

from llm_quant.compat.patching import patched


def test_a_patch_is_undone_even_by_an_error():
    class Base:
        @staticmethod
        def answer():
            return 1

    class Derived(Base):
        pass

    for owner in (Base, Derived, Derived()):
        before = dict(vars(owner))
        with pytest.raises(KeyError), patched(owner, "answer", lambda: 2):
            assert owner.answer() == 2
            raise KeyError
        assert dict(vars(owner)) == before


def test_a_name_that_does_not_exist_is_refused():
    with pytest.raises(AttributeError), patched(pytest, "no_such_name", 1):
        pass
