//! Interleaved rounds, and how their figures are printed.

use std::fmt;

use anyhow::Result;

/// One figure, by round.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

/// Takes every figure once a round, so that a slow spell of the machine falls on all alike.
pub fn interleave(
    rounds: u16,
    mut round: impl FnMut() -> Result<Vec<f64>>,
) -> Result<Vec<Samples>> {
    let mut figures = Vec::new();
    for _ in 0..rounds {
        let values = round()?;
        figures.resize(values.len(), Samples::default());
        figures.iter_mut().zip(values).for_each(|(figure, value)| figure.0.push(value));
    }
    Ok(figures)
}

impl Samples {
    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self) -> f64 {
        let values = self.sorted();
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    }

    /// The ratios, round by round.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
    }

    /// As it is displayed, but in whole numbers.
    pub fn counts(&self) -> String {
        self.summary(|count| format!("{count:.0}"))
    }

    fn summary(&self, show: fn(f64) -> String) -> String {
        match self.sorted()[..] {
            [least, .., most] => {
                format!("{} ({} to {})", show(self.median()), show(least), show(most))
            }
            _ => show(self.median()),
        }
    }
}

/// Three significant digits.
pub fn brief(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let (scaled, unit) = match value.abs() {
        999_500.0.. => (value / 1e6, " M"),
        999.5.. => (value / 1e3, " k"),
        _ => (value, ""),
    };
    let decimals = usize::from(scaled.abs() < 99.95) + usize::from(scaled.abs() < 9.995);
    format!("{scaled:.decimals$}{unit}")
}

/// The median and the range.
impl fmt::Display for Samples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.summary(brief))
    }
}

/// Starts a Markdown table.
pub fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub fn row(name: &str, figures: impl IntoIterator<Item: fmt::Display>) {
    let cells: String = figures.into_iter().map(|figure| format!(" {figure} |")).collect();
    println!("| {name} |{cells}");
}

/// A table with one figure to a row.
pub fn measures<'a>(rows: impl IntoIterator<Item = (&'a str, &'a Samples)>) {
    heading(&["measure", "median (range)"]);
    rows.into_iter().for_each(|(name, samples)| row(name, [samples]));
}
