"""The kinds of panel that the dashboards are made of, and the frame that they share."""

from typing import TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode

from otel_train.base.phases import PHASES

PROMETHEUS = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
TAG = "otel_train"

Panel = TypeVar("Panel", bargauge.Panel, heatmap.Panel, stat.Panel, timeseries.Panel)


def blank(uid: str, title: str) -> dashboard.Dashboard:
    """Return an empty dashboard, with links to the others."""
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags([TAG])
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data").type("prometheus"))
        .link(
            _link("Dashboards", model.DashboardLinkType.DASHBOARDS)
            .tags([TAG])
            .include_vars(True)
            .keep_time(True)
        )
    )


def frame(uid: str, title: str) -> dashboard.Dashboard:
    """Return an empty dashboard with the choice of a run, and links to its traces."""
    runs_of_the_name = "label_values(train_step{job=`${name:raw}`}, train_run_id)"
    return (
        blank(uid, title)
        .with_variable(_choice("name", "Name", "label_values(train_step, job)"))
        .with_variable(_choice("run", "Run", runs_of_the_name))
        .with_variable(
            dashboard.TextBoxVariable("jaeger")
            .label("Jaeger")
            .default_value("http://localhost:16686")
        )
        .link(_traces("Traces of this run", rank="0"))
    )


def number(title: str, about: str, unit: str, query: str, *, now: bool = False) -> stat.Panel:
    """The last value in the time shown, so a finished run has one; or the value right `now`."""
    target = _target(query, title)
    return (
        _describe(stat.Panel(), title, about, unit)
        .with_target(target.instant() if now else target.range())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .no_value("none")
        .span(4)
        .height(4)
    )


def names(title: str, about: str, legend: str, query: str) -> stat.Panel:
    """The legends of what the query finds right now."""
    return (
        _describe(stat.Panel(), title, about, "none")
        .with_target(_target(query, legend).instant())
        .text_mode(options.BigValueTextMode.NAME)
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .no_value("none")
        .span(12)
        .height(4)
    )


def lines(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """A chart over time, of queries by their legends."""
    panel = _describe(timeseries.Panel(), title, about, unit)
    for index, (legend, query) in enumerate(queries.items()):
        panel.with_target(_target(query, legend, chr(ord("A") + index)).range())
    legend_below = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    return panel.legend(legend_below).span(12).height(8)


def by_phase(panel: timeseries.Panel, phases: tuple[str, ...]) -> timeseries.Panel:
    """Give each phase the colour that it has in the report's page."""
    for name in phases:
        colour = {"mode": "fixed", "fixedColor": PHASES[name].colour}
        panel.override_by_name(name, [model.DynamicConfigValue(id_val="color", value=colour)])
    return panel


def stacked(title: str, about: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return lines(title, about, unit, queries).stacking(stacking).fill_opacity(70).min(0)


def rank_heat_map(title: str, about: str, unit: str, query: str) -> heatmap.Panel:
    """One row for each rank, over time. Unlike lines, it stays legible with hundreds of ranks."""
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges")
    return (
        _describe(heatmap.Panel(), title, about, unit)
        .with_target(_target(query, "{{train_rank}}").range())
        .max_data_points(120)
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(options.HeatmapCellLayout.UNKNOWN))
        # From zero: a scale fitted to the data would paint a 1% difference as a straggler.
        .color(colours.steps(64).min(0))
        .cell_values(heatmap.CellValues().unit(unit))
        .y_axis(heatmap.YAxisConfig().axis_label("rank").unit("none"))
        .tooltip(heatmap.HeatmapTooltip().mode(options.TooltipDisplayMode.SINGLE))
        .show_legend()
        .span(12)
        .height(8)
    )


def bars(title: str, about: str, unit: str, legend: str, query: str) -> bargauge.Panel:
    """A bar for each series that the query finds right now."""
    return (
        _describe(bargauge.Panel(), title, about, unit)
        .with_target(_target(query, legend).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .orientation(options.VizOrientation.HORIZONTAL)
        .display_mode(options.BarGaugeDisplayMode.BASIC)
        .min(0)
        .span(12)
        .height(8)
    )


def rank_bars(title: str, about: str, unit: str, query: str) -> bargauge.Panel:
    """A bar for each rank, which links to that rank's traces."""
    panel = bars(title, about, unit, "rank {{train_rank}} on {{host_name}}", query)
    return panel.data_links([_traces("Traces of this rank", rank="${__field.labels.train_rank}")])


def run_link() -> dashboard.DashboardLink:
    """A link from a series to the Run dashboard of its run."""
    url = (
        "/d/otel-train-run?var-datasource=${datasource:percentencode}"
        "&var-name=${__field.labels.name:percentencode}"
        "&var-run=${__field.labels.run:percentencode}&from=${__from}&to=${__to}"
    )
    return _link("This run", model.DashboardLinkType.LINK).url(url)


def _describe(panel: Panel, title: str, about: str, unit: str) -> Panel:
    return panel.title(title).description(about).unit(unit).datasource(PROMETHEUS)


def _target(query: str, legend: str, ref_id: str = "A") -> prometheus.Dataquery:
    target = prometheus.Dataquery().datasource(PROMETHEUS).ref_id(ref_id)
    return target.expr(query).legend_format(legend)


def _choice(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(PROMETHEUS)
        .query(query)
        # No format of Grafana escapes both quotes and backslashes. So the queries have raw strings,
        # which only a backtick can end.
        .regex("/^[^`]*$/")
        .allow_custom_value(False)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_DESC)
    )


def _traces(title: str, *, rank: str) -> dashboard.DashboardLink:
    # `tags` is JSON, for which Grafana cannot escape an id. `tag` takes all after the first colon.
    # Jaeger takes microseconds where Grafana has milliseconds.
    url = (
        "${jaeger:raw}/search?service=${name:percentencode}%2Frank-"
        + rank
        + "&tag=train.run.id%3A${run:percentencode}"
        "&start=${__from}000&end=${__to}000&lookback=custom&limit=20"
    )
    link = _link(title, model.DashboardLinkType.LINK)
    return link.url(url).icon("external link").target_blank(True)


def _link(title: str, kind: model.DashboardLinkType) -> dashboard.DashboardLink:
    # The SDK's default placement tucks links away in a menu.
    return dashboard.DashboardLink(title).type(kind).placement(None)
