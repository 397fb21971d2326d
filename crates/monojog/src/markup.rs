//! Putting anyone's text into HTML, SVG or a terminal so that it stays text.

/// For the content or a quoted attribute of an element.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&quot;",
            _ => escaped.push(character),
        }
    }
    escaped
}

/// A unit's text as a label on one line: without its outer spaces, and with whatever cannot be seen spelled out.
pub fn label(text: &str) -> String {
    let trimmed = text.trim_matches(' ');
    let is_blank = |character: char| {
        character.is_whitespace()
            || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{2064}' | '\u{feff}')
    };
    let (is_all_blank, mut label) = (trimmed.chars().all(is_blank), String::new());
    for character in if trimmed.is_empty() { text } else { trimmed }.chars() {
        match character {
            ' ' if trimmed.is_empty() => label.push('␣'),
            // Overrides of the direction of writing would reorder whatever follows the label.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => {
                label.extend(character.escape_unicode())
            }
            _ if character.is_control() || is_all_blank => label.extend(character.escape_default()),
            _ => label.push(character),
        }
    }
    label
}

/// Keeps right-to-left text from pulling the numbers beside it into its own order.
pub fn isolate(label: &str) -> String {
    let is_right_to_left = |character| matches!(character, '\u{590}'..='\u{8ff}' | '\u{200f}' | '\u{fb1d}'..='\u{fefc}' | '\u{10800}'..='\u{10fff}' | '\u{1e800}'..='\u{1efff}');
    if label.chars().any(is_right_to_left) { format!("\u{2068}{label}\u{2069}") } else { label.into() }
}

/// A whole page that can load nothing from anywhere.
pub fn page(title: &str, style: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n\
         <title>{}</title>\n<style>\n{}{style}</style></head>\n<body>\n{body}</body></html>\n",
        escape(title),
        include_str!("page.css"),
    )
}
