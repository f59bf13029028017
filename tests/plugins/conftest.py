import pytest

import adjoin as aj


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return aj.compile if request.param == "compiled" else lambda function: function
