"""Why Serve has no replica ready, from its controller. Use it in a process that is connected to Ray."""

from collections.abc import Iterator


def find_deployment_problem() -> str | None:
    """Return the last line of Serve's message on a deployment that has failed or cannot be scheduled."""
    return next((message.strip().splitlines()[-1] for message in _list_messages() if message.strip()), None)


def _list_messages() -> Iterator[str]:
    from ray import serve

    for application in serve.status().applications.values():
        for deployment in application.deployments.values():
            if deployment.status in ("UPDATING", "UNHEALTHY", "DEPLOY_FAILED"):
                yield deployment.message
        yield application.message
