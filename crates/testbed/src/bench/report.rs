//! Figures, and the Markdown tables that show them.

use std::time::Duration;

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted: Vec<_> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Numbers get three digits, and no more decimals than that.
pub fn figure(number: f64) -> String {
    let decimals = if number == 0.0 {
        0
    } else {
        2 - number.log10().floor() as i32
    };
    format!("{number:.*}", decimals.clamp(0, 3) as usize)
}

pub fn row(label: &str, cells: &[f64]) {
    let cells: Vec<_> = cells.iter().copied().map(figure).collect();
    println!("| {label} | {} |", cells.join(" | "));
}

pub fn heading(columns: &[&str]) {
    println!(
        "\n| | {} |\n|---|{}",
        columns.join(" | "),
        "---:|".repeat(columns.len())
    );
}
