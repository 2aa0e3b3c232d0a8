"""Keeps the last words of a long-running command in the format of its log."""

import logging
from typing import Any, NoReturn

import click

from segue_fleet.process.logs import configure_logs

log = logging.getLogger(__name__)


class ServiceCommand(click.Command):
    """Under `--log-format json`, a bad flag, a failed start and a crash each end with a line of JSON."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.ClickException as error:
            # The mistake may have come before `--log-format` was read. This second reading raises nothing.
            lenient = self.make_context(ctx.info_name, args, resilient_parsing=True, ignore_unknown_options=True)
            self._end(lenient, error)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            self._end(ctx, error)

    def _end(self, ctx: click.Context, error: Exception) -> NoReturn:
        if ctx.params.get("log_format") != "json":
            raise error
        configure_logs("error", "json", str(self.name))
        if isinstance(error, click.ClickException):
            log.critical("%s", error.format_message())
            raise SystemExit(error.exit_code)
        log.critical("segue %s failed", self.name, exc_info=error)
        raise SystemExit(1)
