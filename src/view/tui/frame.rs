//! What surrounds every view: the title, the bar, the tabs, the top finding and the keys.

use itertools::Itertools;
use ratatui::{
    Frame,
    layout::{Constraint, Layout},
    style::{Color, Modifier, Style, Stylize},
    text::{Line, Span},
};
use unicode_width::UnicodeWidthStr;

use super::{
    screen::{Question, Screen, View},
    source::Stop,
};
use crate::{
    domain::{text::clip, units::size},
    explain::{
        findings::{Finding, Severity},
        model::Model,
    },
    view::present::{Tone, cluster},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Live,
    Paused,
    Replay,
    Playing,
}

pub fn style(tone: Tone) -> Style {
    match tone {
        Tone::Plain => Style::new(),
        Tone::Heading => Style::new().bold(),
        Tone::TableHead => Style::new().cyan().bold(),
        Tone::Faint => Style::new().dim(),
        Tone::Chart => Style::new().cyan(),
        Tone::Code => Style::new().green(),
        Tone::Alert(Severity::Info) => Style::new().bold(),
        Tone::Alert(Severity::Warning) => Style::new().yellow().bold(),
        Tone::Alert(Severity::Critical) => Style::new().red().bold(),
    }
}

/// As many of `items` as fit, from the first.
fn as_fit(items: impl IntoIterator<Item = String>, separator: &str, width: usize) -> String {
    let mut used = 0;
    let mut fitting = items.into_iter().take_while(|item| {
        used += item.width() + separator.len();
        used <= width + separator.len()
    });
    fitting.join(separator)
}

fn title(model: &Model, mode: Mode, width: usize) -> Line<'static> {
    let (marker, colour) = match mode {
        Mode::Live => ("● live  ", Color::Green),
        Mode::Paused => ("‖ paused", Color::Yellow),
        Mode::Replay => ("‖ replay", Color::Yellow),
        Mode::Playing => ("▶ replay", Color::Green),
    };
    let lost = model.state.past.totals.lost_events;
    let note = match model.history.cluster_rate(|sample| sample.cost_us) {
        _ if lost > 0 => format!("  {lost} events lost"),
        Some(rate) if width >= 90 => format!("  cost {:.1}% CPU", rate / 1e4),
        _ => String::new(),
    };
    let right = format!(" {}{note}", model.state.at.clock());
    let room = width.saturating_sub(13 + marker.width() + right.width() + 2);
    let middle = clip(&cluster::title(model), room);
    let padding = " ".repeat(room - middle.width() + 1);
    Line::from(vec![" pgmemtrace  ".bold(), middle.into(), padding.into(), marker.fg(colour), right.into()])
}

fn bar(model: &Model, width: usize) -> Line<'static> {
    let ledger = &model.ledger;
    let (usage, outlook) =
        (format!(" {}  ", cluster::usage(model)), format!("  {}", cluster::outlook(model)));
    let cells = width.saturating_sub(usage.width() + 35).min(80);
    let shared = ledger.all_shared();
    let limit = model.state.host.nearest_limit();
    let parts = [
        ('█', Color::Blue, shared),
        ('▓', Color::Green, (ledger.total() - shared).saturating_sub(ledger.swapped)),
        ('▒', Color::Magenta, model.besides_cluster()),
        ('░', Color::DarkGray, limit.cache),
        ('·', Color::DarkGray, limit.bytes),
    ];
    let (mut bytes, mut drawn) = (0.0, 0);
    let spans = parts.map(|(shade, colour, part)| {
        bytes += part as f64;
        let end = ((bytes / limit.bytes.max(1) as f64 * cells as f64).round() as usize).min(cells);
        shade.to_string().repeat(end - std::mem::replace(&mut drawn, end)).fg(colour)
    });
    Line::from_iter([usage.into()].into_iter().chain(spans).chain([Span::from(outlook)]))
}

fn ledger(model: &Model, width: usize) -> Line<'static> {
    let ledger = &model.ledger;
    // The small parts make way for the large, and those that remain keep their order.
    let parts =
        ledger.parts().into_iter().chain([("swapped", ledger.swapped)]).filter(|(_, bytes)| *bytes > 0);
    let mut parts = parts.map(|(name, bytes)| (bytes, format!("{name} {}", size(bytes)))).collect_vec();
    while parts.iter().map(|(_, text)| text.len() + 3).sum::<usize>() > width + 1 {
        parts.remove(parts.iter().position_min().unwrap_or(0));
    }
    let texts = parts.into_iter().map(|(_, text)| text).chain([format!("cache {}", size(ledger.cache))]);
    Line::from(format!(" {}", as_fit(texts, "   ", width.saturating_sub(2))))
}

impl Screen {
    fn tabs(&self, findings: &[Finding], width: usize) -> Line<'static> {
        let warnings = findings.iter().filter(|finding| finding.severity > Severity::Info).count();
        let gap = if width >= 90 { "  " } else { " " };
        let tabs = View::ALL.iter().enumerate().flat_map(|(at, view)| {
            let count = if *view == View::Findings && warnings > 0 {
                format!(" ({warnings})")
            } else {
                String::new()
            };
            let label = Span::from(format!("{} {view:?}{count}", at + 1));
            [
                Span::from(if at == 0 { " " } else { gap }),
                if *view == self.view {
                    label.add_modifier(Modifier::REVERSED | Modifier::BOLD)
                } else {
                    label
                },
            ]
        });
        Line::from_iter(tabs)
    }

    fn alert(&self, model: &Model, findings: &[Finding], width: usize) -> Line<'static> {
        let warning = findings.first().filter(|finding| finding.severity > Severity::Info);
        let (tone, text, key) = match (&self.message, warning, model.state.cluster.missing.first()) {
            (Some(message), ..) => (Tone::Heading, message.clone(), ""),
            (_, Some(finding), _) => {
                (Tone::Alert(finding.severity), format!("! {}.", finding.summary), " 7 for more")
            }
            (_, _, Some(gap)) => (Tone::Faint, format!("{gap}."), " 5 for more"),
            _ => return Line::default(),
        };
        Line::from(vec![
            Span::styled(format!(" {}", clip(&text, width.saturating_sub(key.len() + 2))), style(tone)),
            key.dim(),
        ])
    }

    fn keys(&self, mode: Mode, width: usize) -> Line<'static> {
        if let Some((question, text)) = &self.prompt {
            let label = match question {
                Question::Filter => " Filter: ".to_owned(),
                Question::Time => " Go to (14:03, 10m ago, or a timestamp): ".to_owned(),
                Question::Stop(Stop { pid, statement: Some(_), .. }) => {
                    format!(" Cancel the statement of backend {pid}? y does: ")
                }
                Question::Stop(Stop { pid, .. }) => format!(" Terminate backend {pid}? y does: "),
            };
            return Line::from(vec![label.bold(), format!("{text}█").into()]);
        }
        let filter = Some(&self.arrangement.filter)
            .filter(|filter| !filter.is_empty())
            .map(|filter| format!("filter: {}", clip(filter, 16)));
        let here: &[&str] = match self.view {
            _ if self.shows_help || self.detail.is_some() => &["↑↓ scroll", "Esc back"],
            View::Backends => &["Enter detail", "/ filter", "s sort", "g group"],
            View::Stacks if !self.shows_document() => &["↑↓←→ select", "Enter zoom", "m next"],
            View::Stacks => &["↑↓ scroll", "m next"],
            View::Host | View::Findings => &["↑↓ scroll"],
            _ => &["Enter detail", "/ filter"],
        };
        let time: &[&str] = match mode {
            Mode::Live => &["Space pause", "a trace calls", "t/T step", "w save"],
            Mode::Paused => &["Space live", "t/T step", "b go to", "n/N event"],
            Mode::Replay => &["t/T step", "Space play", "b go to", "n/N event"],
            Mode::Playing => &["Space pause", "t/T step", "b go to", "n/N event"],
        };
        let last = "  ? help  q quit";
        let keys = filter.into_iter().chain(here.iter().chain(time).map(|key| (*key).to_owned()));
        Line::from(format!(" {}{last}", as_fit(keys, "  ", width.saturating_sub(last.len() + 1)))).dim()
    }

    pub fn draw(&mut self, frame: &mut Frame, model: &Model, findings: &[Finding], mode: Mode) {
        let (area, one) = (frame.area(), Constraint::Length(1));
        let width = usize::from(area.width);
        if area.width < 30 || area.height < 9 {
            return frame.render_widget("Too small: q quits", area);
        }
        let [title_row, bar_row, ledger_row, tabs_row, body, alert_row, keys_row] =
            Layout::vertical([one, one, one, one, Constraint::Fill(1), one, one]).areas(area);
        frame.render_widget(title(model, mode, width), title_row);
        frame.render_widget(bar(model, width), bar_row);
        frame.render_widget(ledger(model, width), ledger_row);
        frame.render_widget(self.tabs(findings, width), tabs_row);
        self.draw_body(model, findings, body, frame.buffer_mut());
        frame.render_widget(self.alert(model, findings, width), alert_row);
        frame.render_widget(self.keys(mode, width), keys_row);
    }
}
