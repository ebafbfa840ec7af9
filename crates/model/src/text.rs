//! Small pieces of text for people.

use std::fmt::Display;

/// A span of time as kubectl prints ages.
pub fn age(seconds: i64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    let both = |large: i64, unit: char, small: i64, subunit: char| {
        if small == 0 {
            format!("{large}{unit}")
        } else {
            format!("{large}{unit}{small}{subunit}")
        }
    };
    match minutes {
        ..2 => format!("{}s", seconds.max(0)),
        2..10 => both(minutes, 'm', seconds % 60, 's'),
        10..180 => format!("{minutes}m"),
        _ if hours < 8 => both(hours, 'h', minutes % 60, 'm'),
        _ if hours < 48 => format!("{hours}h"),
        _ if days < 8 => both(days, 'd', hours % 24, 'h'),
        _ => format!("{days}d"),
    }
}

pub fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

/// "1 pod", "2 pods".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Whether a terminal would act on it instead of showing it.
pub fn acts(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes what a terminal would act on, so that text from a cluster stays text.
pub fn inert(text: &str) -> String {
    text.chars()
        .map(|c| {
            if acts(c) {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// `text` as one word for a shell. Every name in a printed command goes through this.
///
/// What a terminal would act on is written as octal escapes in `$'...'`, so that the command is the
/// same on the screen and when pasted. So is a backtick, which ends a command in a finding.
pub fn quoted(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=:+".contains(c);
    let needs_escape = |c: char| acts(c) || c == '`';
    // zsh replaces `=name` with a program's path.
    if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) {
        return text.to_owned();
    }
    if !text.contains(needs_escape) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    // A quote gets an octal escape too, so the word stays one in a shell that lacks `$'...'`.
    let escape = |c: char| {
        if needs_escape(c) || matches!(c, '\'' | '\\') {
            join(
                c.to_string().bytes().map(|byte| format!("\\{byte:03o}")),
                "",
            )
        } else {
            c.to_string()
        }
    };
    format!("$'{}'", join(text.chars().map(escape), ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_get_coarser_as_they_grow() {
        let ages = [-3, 119, 120, 125, 600, 11_000, 100_000, 180_000, 900_000].map(age);
        assert_eq!(
            ages,
            [
                "0s", "119s", "2m", "2m5s", "10m", "3h3m", "27h", "2d2h", "10d"
            ]
        );
    }

    #[test]
    fn a_name_becomes_one_word_that_a_shell_leaves_alone() {
        for (name, word) in [
            ("kube-system", "kube-system"),
            ("", "''"),
            ("=ls", "'=ls'"),
            ("t$(id)", "'t$(id)'"),
            ("a b'c", r"'a b'\''c'"),
            ("`a'\\", r"$'\140a\047\134'"),
            ("é\n1\u{9b}", r"$'é\0121\302\233'"),
        ] {
            assert_eq!(quoted(name), word);
        }
    }

    #[test]
    fn escape_sequences_are_shown_and_not_obeyed() {
        assert_eq!(inert("é\u{1b}[2J\n"), "é\\u{1b}[2J\\n");
    }
}
