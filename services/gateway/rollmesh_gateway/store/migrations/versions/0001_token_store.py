"""Calls, closed attempts, and the weights being served."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "gateway_calls",
        sa.Column("attempt_id", sa.String, primary_key=True),
        sa.Column("call_index", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
    )
    op.create_table("gateway_closed_attempts", sa.Column("attempt_id", sa.String, primary_key=True))
    op.create_table(
        "gateway_weights",
        sa.Column("policy_id", sa.String, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("folder", sa.String, nullable=False),
        sa.Column("fingerprint", sa.String, nullable=False),
    )
