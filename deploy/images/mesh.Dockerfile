# The scheduler, gateway, learner and runner, with the torch engine and back end. Build it from the repository's root.
ARG BASE=python:3.12-slim

# The list is made apart, so that other changes to pyproject.toml leave the large layers below in the cache.
FROM $BASE AS lists
COPY pyproject.toml constraints.txt /lists/
RUN cd /lists && grep '^torch==' constraints.txt > torch.txt && python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['train'], *extras['postgres'], *extras['k8s'], sep='\n')" > requirements.txt

FROM $BASE
# Point either at torch's CPU wheels to leave out several gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
COPY --from=lists /lists/torch.txt /tmp/
RUN pip install --no-cache-dir --no-compile --requirement /tmp/torch.txt

COPY --from=lists /lists/requirements.txt /lists/constraints.txt /tmp/
# Importing compiles the few modules that the services load, in a fraction of the time that all would take.
RUN pip install --no-cache-dir --no-compile --requirement /tmp/requirements.txt --constraint /tmp/constraints.txt hatchling \
    && python -c "import aiohttp, alembic.command, kubernetes, peft, psycopg, pyarrow, renderers, tensorboard.summary, typer"

COPY . /tmp/rollmesh
RUN pip install --no-cache-dir --no-deps --no-build-isolation /tmp/rollmesh \
    && rm -r /tmp/rollmesh \
    && useradd --uid 10001 --create-home rollmesh
ENV PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["rollmesh"]
