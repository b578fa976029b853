"""This module reads a job's schedule."""

import datetime
import zoneinfo
from typing import TYPE_CHECKING, Any, Self

import pydantic

from nirflow.tasks.execution.units import parse_duration

if TYPE_CHECKING:
    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

_LONGEST = 366 * 86400
# Intervals count from here, so that a restart does not shift them.
_ANCHOR = datetime.datetime(2024, 1, 1)


class Schedule(pydantic.BaseModel, extra="forbid", frozen=True):
    cron: str | None = None
    interval: float | None = None
    timezone: str = "UTC"

    @pydantic.field_validator("cron")
    @classmethod
    def _is_cron(cls, cron: str) -> str:
        from prefect.client.schemas.schedules import CronSchedule

        try:
            return CronSchedule(cron=cron).cron
        except ValueError:
            raise ValueError("expected minute, hour, day, month and weekday, as in '0 2 * * *'") from None

    @pydantic.field_validator("interval", mode="before")
    @classmethod
    def _is_duration(cls, interval: Any) -> float:
        if not 1 <= (seconds := parse_duration(interval)) <= _LONGEST:
            raise ValueError("expected between 1s and 366d")
        return seconds

    @pydantic.field_validator("timezone")
    @classmethod
    def _is_zone(cls, name: str) -> str:
        zones = {zone.lower(): zone for zone in zoneinfo.available_timezones() | {"UTC"}}
        if name.lower() not in zones:
            raise ValueError("expected a name such as Europe/Berlin")
        return zones[name.lower()]

    @pydantic.model_validator(mode="after")
    def _is_one(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give one of cron and interval")
        return self

    def to_prefect(self) -> "CronSchedule | IntervalSchedule":
        from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

        if self.interval is None:
            return CronSchedule(cron=self.cron or "", timezone=self.timezone)
        anchor = _ANCHOR.replace(tzinfo=zoneinfo.ZoneInfo(self.timezone))
        interval = datetime.timedelta(seconds=self.interval)
        return IntervalSchedule(interval=interval, anchor_date=anchor, timezone=self.timezone)

    def __str__(self) -> str:
        return f"on the schedule {self.cron} ({self.timezone})" if self.cron else f"every {self.interval:g} s"
