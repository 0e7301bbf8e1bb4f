import pickle

import pytest

from botorch_mocu.exceptions import InputError, NotGaussianError, UnsupportedInputError


@pytest.mark.parametrize("error_type", [InputError, UnsupportedInputError, NotGaussianError])
@pytest.mark.parametrize("messages", [(), ("One\nproblem.",), ("First.", "Second.")])
def test_messages_are_joined_and_survive_pickling(error_type, messages):
    original = error_type(*messages)
    for error in (original, pickle.loads(pickle.dumps(original))):
        assert type(error) is error_type
        assert error.messages == messages
        assert str(error) == "\n".join(messages)
