"""The first format of the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "groups",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("split", sa.Text, nullable=False),
        sa.Column("task_index", sa.BigInteger, nullable=False),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("unfinished", sa.Integer, nullable=False),
        sa.Column("step", sa.BigInteger, index=True),
    )
    op.create_table(
        "tasks",
        sa.Column("group_id", sa.Text, primary_key=True),
        sa.Column("task_json", sa.Text, nullable=False),
    )
    op.create_table(
        "rollouts",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("group_id", sa.Text, nullable=False, index=True),
        sa.Column("state", sa.Integer, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("attempts_allowed", sa.Integer, nullable=False),
        sa.Column("reward", sa.Double),
        sa.Column("result", sa.LargeBinary),
        sa.Index("ix_rollouts_state", "state", "serial"),
    )
    op.create_table(
        "attempts",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("rollout_id", sa.Text, nullable=False, index=True),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("runner", sa.Text, nullable=False),
        sa.Column("trace_id", sa.Text, nullable=False, unique=True),
        sa.Column("root_span_id", sa.Text, nullable=False),
        sa.Column("phase", sa.Integer, nullable=False, index=True),
        sa.Column("deadline", sa.Double, nullable=False),
        sa.Column("start_time", sa.Double, nullable=False),
        sa.Column("end_time", sa.Double),
        sa.Column("event_count", sa.Integer, nullable=False),
        sa.Column("event_bytes", sa.BigInteger, nullable=False),
        sa.Column("agent_span_count", sa.Integer, nullable=False),
        sa.Column("agent_span_bytes", sa.BigInteger, nullable=False),
        sa.Column("refused_call_count", sa.Integer, nullable=False),
        sa.Column("result", sa.LargeBinary),
        sa.Column("output_json", sa.Text),
        sa.Column("log", sa.LargeBinary),
    )
    op.create_table(
        "runner_tokens",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("issue_time", sa.Double, nullable=False),
        sa.Column("revoke_time", sa.Double),
    )
    op.create_table(
        "runners",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("session", sa.Text, nullable=False),
        sa.Column("mesh", sa.Text, nullable=False),
        sa.Column("terms_json", sa.Text, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("attempt_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("event", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "spans",
        sa.Column("attempt_id", sa.Text, primary_key=True),
        sa.Column("trusted", sa.Boolean, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("service", sa.Text, nullable=False),
        sa.Column("end_time", sa.Double, nullable=False),
        sa.Column("call", sa.LargeBinary),
        sa.Column("span", sa.LargeBinary, nullable=False),
    )
