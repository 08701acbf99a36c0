//! Build-time code keeps its meaning under the attributes, and runs outside kernels too.

use std::collections::BTreeMap;
use std::fmt::Display;

#[derive(Clone, Debug, PartialEq, PartialOrd)]
enum Size {
    Small,
    Large(String),
}

struct Table<'a> {
    rows: BTreeMap<&'a str, Vec<usize>>,
    sizes: &'a [Size],
}

#[tlx::device]
impl<'a> Table<'a> {
    const fn is_wide(columns: usize) -> bool {
        columns > 2
    }

    fn insert(&mut self, name: &'a str, mut n: usize) {
        while n > 0 {
            self.rows.entry(name).or_default().push(n % 10);
            n /= 10;
        }
        if self.sizes.first() == Some(&Size::Small) && !name.is_empty() {
            self.rows.retain(|_, row| row.len() < 5 || row[0] == 0);
        }
    }

    fn describe(self, suffix: impl Display) -> Result<String, std::num::ParseIntError> {
        let mut text = String::new();
        for (name, row) in self.rows {
            let middle = &row[1..row.len() - 1];
            let kind = if Self::is_wide(row.len()) { "wide" } else { "narrow" };
            match middle {
                [digit, ..] if *digit > 5 && *name != *"v" => text += &format!("{kind} {name} "),
                _ if row.iter().sum::<usize>() >= "9".parse::<usize>()? => text.push('+'),
                _ => {}
            }
        }
        let limit = if text.is_empty() { return Ok(text) } else { [0u8; 1 + 2].len() };
        Ok(text.chars().take(limit * 4).collect::<String>() + &suffix.to_string())
    }
}

#[test]
fn collections_strings_and_guards() {
    let mut table = Table { rows: BTreeMap::new(), sizes: &[Size::Small] };
    for (name, n) in [("k", 176), ("long", 123_456), ("v", 192)] {
        table.insert(name, n);
    }
    assert_eq!(table.describe('!').unwrap(), "wide k +!");
}

#[tlx::device]
fn largest<T: PartialOrd + Clone>(items: &[T]) -> Option<T> {
    let mut best: Option<T> = None;
    for index in (0..items.len()).rev() {
        if best.is_none() || Some(&items[index]) > best.as_ref() {
            best = Some(items[index].clone());
        }
    }
    best
}

#[test]
fn generic_comparisons() {
    let large = Size::Large("b".into());
    assert_eq!(largest(&[Size::Small, large.clone(), Size::Large("a".into())]), Some(large));
    assert_eq!(largest(&[0.5, -1.0]), Some(0.5));
}

#[tlx::device]
fn consume(names: Vec<String>, reverses: bool) -> usize {
    let letters: String = ('a'..char::from(b'd')).collect();
    let kept = 'found: {
        if reverses {
            break 'found names.into_iter().rev().take(1).collect();
        }
        vec![letters]
    };
    #[cfg(any())]
    if true {
        compile_error!("attributes stay on their statements");
    }
    (1..=kept.len()).sum::<usize>() + kept[0].len()
}

#[test]
fn moves_labels_and_attributes() {
    let names = || vec!["q".to_owned(), "value".to_owned()];
    assert_eq!([consume(names(), true), consume(names(), false)], [6, 4]);
}

macro_rules! apply {
    (double, $number:expr) => {
        $number *= 2
    };
    ($ty:ty, $number:expr) => {
        $number += size_of::<$ty>()
    };
}

#[derive(Debug, PartialEq)]
struct Borrowed<'a> {
    text: &'a str,
    length: usize,
    show: Option<Box<[usize]>>,
}

#[tlx::device]
fn constants() -> &'static [Option<u8>] {
    &[Some(1), None]
}

#[tlx::device]
fn borrows(mut n: usize) -> usize {
    const LIMIT: usize = 3;
    apply!(double, n);
    apply!(u16, n);
    let kept = Borrowed { text: &n.to_string(), length: LIMIT.max(n), show: Some(Box::new([n])) };
    let pointer: fn(usize) -> usize = |x| x + LIMIT.min(1);
    for _ in 0..n {
        apply!(double, n);
        apply!(u16, n);
    }
    pointer(n) + (String::from("ab").len(), kept.text.len() + kept.length).1
}

#[test]
fn temporaries_constants_and_the_words_of_macros() {
    assert_eq!((borrows(0), constants().len()), (19, 2));
}
