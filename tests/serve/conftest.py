import pytest

from tests.serve.support import start_server_process


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The default server, but for its limits."""
    with start_server_process(
        tmp_path_factory.mktemp("server"), "--max-upload-mb=10", "--max-pixels=5000000"
    ) as started:
        yield started
