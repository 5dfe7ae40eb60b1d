//! Pieces of a config string that remember their place.

use std::ops::Range;

use super::error::{ConfigErrorKind, Mistake};

/// A piece of the input, without white space at either end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    start: usize,
}

impl<'a> Token<'a> {
    /// The whole input, less the quotes that `cmd.exe` and some `.env` readers leave on a value.
    pub(super) fn new(input: &'a str) -> Self {
        let whole = Self::at(input, 0);
        let unquoted = |quote| whole.text.strip_prefix(quote)?.strip_suffix(quote);
        match unquoted('"').or_else(|| unquoted('\'')) {
            Some(inner) => Self::at(inner, whole.start + 1),
            None => whole,
        }
    }

    fn at(text: &'a str, start: usize) -> Self {
        let rest = text.trim_start();
        Self { text: rest.trim_end(), start: start + text.len() - rest.len() }
    }

    pub(super) fn range(self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    pub(super) fn is_empty(self) -> bool {
        self.text.is_empty()
    }

    pub(super) fn split_at(self, index: usize) -> (Self, Self) {
        let (head, tail) = self.text.split_at(index);
        (Self::at(head, self.start), Self::at(tail, self.start + index))
    }

    pub(super) fn split_once(self, separator: char) -> Option<(Self, Self)> {
        let (head, tail) = self.text.split_once(separator)?;
        Some((Self::at(head, self.start), Self::at(tail, self.range().end - tail.len())))
    }

    pub(super) fn split(self, separator: char) -> impl Iterator<Item = Self> {
        self.text.split(separator).scan(self.start, move |start, piece| {
            let token = Self::at(piece, *start);
            *start += piece.len() + separator.len_utf8();
            Some(token)
        })
    }

    /// Whether this is the word `name`, whatever its case and however its parts are joined.
    pub(super) fn is(self, name: &str) -> bool {
        !self.text.starts_with('-') && letters(self.text).eq(letters(name))
    }

    /// The one of `names` that this could be a slip for.
    pub(super) fn nearest(self, names: &[&'static str]) -> Option<&'static str> {
        // Longer than any name, and short enough to keep the quadratic distance quick.
        let word: String = letters(self.text).take(40).collect();
        let distance = |name: &str| {
            let name: String = letters(name).collect();
            let extends = word.len() >= 3 && (name.starts_with(&word) || word.starts_with(&name));
            if extends { 1 } else { strsim::osa_distance(&word, &name) }
        };
        let (distance, name) = names.iter().map(|&name| (distance(name), name)).min()?;
        (distance <= (name.len() / 3).max(1)).then_some(name)
    }

    pub(super) fn mistake(self, kind: ConfigErrorKind, message: impl Into<String>) -> Mistake {
        Mistake::new(kind, self.range(), message.into())
    }
}

fn letters(word: &str) -> impl Iterator<Item = char> {
    word.chars()
        .filter(|&c| !c.is_whitespace() && c != '_' && c != '-')
        .map(|c| c.to_ascii_lowercase())
}
