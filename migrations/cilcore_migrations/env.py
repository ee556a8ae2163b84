"""Alembic's entry point. `cilcore.storage.sql.schema` supplies the connection and owns the transaction."""

from alembic import context

from cilcore.storage.sql.tables import metadata

context.configure(connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True)
context.run_migrations()
