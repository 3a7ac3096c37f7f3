//! The charts of `docs/performance.md`.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::rounds::brief;
use crate::server::System;

const SIZE: (u32, u32) = (860, 440);
const FONT: (&str, u32) = ("sans-serif", 16);

/// Okabe and Ito's palette, which the colour-blind can tell apart.
fn colour(system: System) -> RGBColor {
    match system {
        System::Floor => RGBColor(153, 153, 153),
        System::Heirlock | System::HeirlockTls => RGBColor(0, 114, 178),
        System::HeirlockAsleep => RGBColor(86, 180, 233),
        System::Redis | System::RedisTls => RGBColor(213, 94, 0),
        System::RedisSafe => RGBColor(230, 159, 0),
        System::Valkey => RGBColor(0, 0, 0),
        System::Postgres => RGBColor(0, 158, 115),
        System::Etcd => RGBColor(204, 121, 167),
    }
}

/// Whole powers of ten around the values.
fn decades(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let (least, most) = (values.clone().fold(f64::MAX, f64::min), values.fold(0.0, f64::max));
    10_f64.powf(least.log10().floor())..10_f64.powf(most.log10().ceil())
}

fn swatch(system: System) -> impl Fn((i32, i32)) -> Rectangle<(i32, i32)> {
    move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour(system).filled())
}

/// A group of bars for each shape.
pub fn throughput(path: &Path, shapes: &[String], rates: &[(System, Vec<f64>)]) -> Result<()> {
    let canvas = SVGBackend::new(path, SIZE).into_drawing_area();
    canvas.fill(&WHITE)?;
    let heights = decades(rates.iter().flat_map(|(_, rates)| rates.iter().copied()));
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .x_label_area_size(46)
        .y_label_area_size(76)
        .build_cartesian_2d(-0.5..shapes.len() as f64 - 0.5, heights.clone().log_scale())?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_labels(shapes.len())
        .x_label_formatter(&|&x| shapes[x.round() as usize].clone())
        .y_label_formatter(&|&y| brief(y))
        .x_desc("connections × requests in flight on each")
        .y_desc("pairs a second (log scale)")
        .draw()?;
    let width = 0.84 / rates.len() as f64;
    for (place, (system, rates)) in rates.iter().enumerate() {
        let bars = rates.iter().enumerate().map(|(group, &rate)| {
            let left = group as f64 - 0.42 + place as f64 * width;
            Rectangle::new(
                [(left, heights.start), (left + 0.9 * width, rate)],
                colour(*system).filled(),
            )
        });
        chart.draw_series(bars)?.label(system.name()).legend(swatch(*system));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(FONT)
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}

/// A line through each system's points of pairs a second and microseconds.
pub fn latency(path: &Path, lines: &[(System, Vec<(f64, f64)>)]) -> Result<()> {
    let canvas = SVGBackend::new(path, SIZE).into_drawing_area();
    canvas.fill(&WHITE)?;
    let points = lines.iter().flat_map(|(_, points)| points);
    let (rates, times) = (decades(points.clone().map(|it| it.0)), decades(points.map(|it| it.1)));
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .margin_right(32)
        .x_label_area_size(46)
        .y_label_area_size(76)
        .build_cartesian_2d(rates.log_scale(), times.log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_label_formatter(&|&x| brief(x))
        .y_label_formatter(&|&y| brief(y))
        .x_desc("pairs started each second (log scale)")
        .y_desc("p99 in µs (log scale)")
        .draw()?;
    for (system, points) in lines {
        let line =
            LineSeries::new(points.clone(), colour(*system).filled().stroke_width(2)).point_size(3);
        chart.draw_series(line)?.label(system.name()).legend(swatch(*system));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::LowerRight)
        .label_font(FONT)
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
