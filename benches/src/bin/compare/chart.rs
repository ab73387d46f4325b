//! A bar chart, as SVG.

const LABELS: f64 = 230.0;
const LONGEST: f64 = 380.0;
const ROW: usize = 28;

/// Each bar has a name, a value, and whether it is ours.
pub fn bars(title: &str, bars: &[(&str, f64, bool)]) -> String {
    let largest = bars.iter().map(|bar| bar.1).fold(0.0, f64::max);
    let height = ROW * (bars.len() + 2);
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 670 {height}" font-family="sans-serif" font-size="13">"#
        ),
        format!(r#"<rect width="670" height="{height}" fill="white"/>"#),
        format!(r#"<text x="12" y="24" font-weight="bold">{title}</text>"#),
    ];
    for (place, &(name, value, is_ours)) in bars.iter().enumerate() {
        let top = ROW * (place + 1) + 14;
        let width = LONGEST * value / largest;
        let baseline = top + 15;
        let colour = if is_ours { "#c2410c" } else { "#94a3b8" };
        lines.extend([
            format!(
                r#"<text x="{}" y="{baseline}" text-anchor="end">{name}</text>"#,
                LABELS - 8.0
            ),
            format!(
                r#"<rect x="{LABELS}" y="{top}" width="{width:.0}" height="20" fill="{colour}"/>"#
            ),
            format!(
                r#"<text x="{:.0}" y="{baseline}">{value:.0}</text>"#,
                LABELS + width + 6.0
            ),
        ]);
    }
    lines.join("\n") + "\n</svg>\n"
}
