//! The printing of spaces.

use heirlock::internals::wire::operator::Text;
use heirlock::internals::wire::spaces::SpaceRow;

use super::settings;
use crate::commands::options::Shared;
use crate::commands::printer::{Printer, escape_controls};
use crate::commands::steward::Layout;

const HEADINGS: [&str; 4] = ["SPACE", "SERVER", "STANDBY", "SETTINGS"];

pub fn print<'a>(
    shared: &Shared,
    layout: &Layout,
    rows: impl IntoIterator<Item = &'a SpaceRow>,
    if_empty: &str,
) -> anyhow::Result<()> {
    let rows = Vec::from_iter(rows.into_iter().map(|row| (row, cells(row, layout))));
    let [first, second, third] = [0, 1, 2].map(|column| {
        rows.iter().map(|it| it.1[column].len()).fold(HEADINGS[column].len(), usize::max)
    });
    let line = |[space, server, standby, settings]: &[String; 4]| {
        let line = format!("{space:first$}  {server:second$}  {standby:third$}  {settings}");
        escape_controls(line.trim_end())
    };
    let (mut printer, heading) = (Printer::new(shared), line(&HEADINGS.map(Into::into)));
    rows.iter().try_for_each(|(row, cells)| printer.value(row, &heading, |_| line(cells)))?;
    printer.finish(if_empty)
}

fn cells(row: &SpaceRow, layout: &Layout) -> [String; 4] {
    let is_followed_by_all = row.space.0.is_default() && layout.servers.len() > 1;
    let standby = match (row.moving_to, row.standby, row.in_step) {
        (Some(Text(server)), ..) => format!("{server} (moving there)"),
        (_, Some(Text(server)), true) => format!("{server} (in step)"),
        (_, Some(Text(server)), false) => server.to_string(),
        (_, None, true) if is_followed_by_all => "all (one in step)".into(),
        (_, None, false) if is_followed_by_all => "all".into(),
        (_, None, true) => "in step".into(),
        (_, None, false) => "-".into(),
    };
    let server = row.server.map_or("none".into(), |it| it.0.to_string());
    [row.space.0.to_string(), server, standby, settings::describe(&row.settings)]
}
