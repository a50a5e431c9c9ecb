//! The draft rows of a proposal, and the checks of section 6.3, step 5.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;

use super::rules::check_tokens;
use super::vector::{self, Stored};
use super::{BLOCK, Error, Result};

const SUM_TOLERANCE: f64 = 1e-3;
/// Small enough that the check's second look at each value comes from the first-level cache.
const CHECK_CHUNK: usize = 1024;

/// Rows that have passed every check, read where they lie.
pub struct DraftRows {
    data: Box<dyn AsRef<[u8]> + Send + Sync>,
    rows: Vec<Layout>,
    tokens: Vec<u32>,
    vocab: usize,
}

/// Where a row lies, in words of four bytes.
struct Layout {
    ids: Option<Range<usize>>,
    values: Range<usize>,
    sum: f64,
}

/// The drafter's probabilities at one position, dense or sparse.
pub struct DraftRow<'a> {
    /// `None` for a dense row.
    ids: Option<&'a [Stored]>,
    values: &'a [Stored],
    pub sum: f64,
}

impl DraftRows {
    /// Maps a file of dense rows. It must not change while the rows are alive.
    pub fn mapped(path: &Path, tokens: Vec<u32>, vocab: usize) -> Result<Self> {
        // Opening a pipe would block for ever.
        if !path.metadata().map_err(Error::Io)?.is_file() {
            return Err(Error::Io(std::io::Error::other("not a regular file")));
        }
        let file = File::open(path).map_err(Error::Io)?;
        check_dense_size(file.metadata().map_err(Error::Io)?.len(), &tokens, vocab)?;
        // Linux maps 16 pages a fault, which measures faster than populating the map up front.
        // SAFETY: the mapping is read-only, and the cache never writes to or truncates an object
        // that it has published. Removing the file leaves the mapping intact.
        let map = unsafe { Mmap::map(&file) };
        Self::dense(map.map_err(Error::Io)?, tokens, vocab)
    }

    pub fn dense(
        data: impl AsRef<[u8]> + Send + Sync + 'static,
        tokens: Vec<u32>,
        vocab: usize,
    ) -> Result<Self> {
        check_dense_size(data.as_ref().len() as u64, &tokens, vocab)?;
        let layout = |row| Layout {
            ids: None,
            values: row * vocab..(row + 1) * vocab,
            sum: 0.0,
        };
        let rows = (0..tokens.len()).map(layout).collect();
        Self {
            data: Box::new(data),
            rows,
            tokens,
            vocab,
        }
        .checked()
    }

    pub fn sparse(
        data: impl AsRef<[u8]> + Send + Sync + 'static,
        tokens: Vec<u32>,
        vocab: usize,
    ) -> Result<Self> {
        let words = data.as_ref().as_chunks::<4>().0;
        let (mut rows, mut end) = (Vec::new(), 0);
        for position in 1..=tokens.len() {
            let count = (words.get(end).map(|&word| number(word)))
                .filter(|&count| count <= (words.len() - end - 1) / 2)
                .ok_or_else(|| bad_row(position, "is cut short"))?;
            let ids = end + 1..end + 1 + count;
            if !words[ids.clone()].is_sorted_by(|&a, &b| number(a) < number(b)) {
                return Err(bad_row(position, "has ids that do not rise"));
            }
            if words[ids.clone()]
                .last()
                .is_some_and(|&id| number(id) >= vocab)
            {
                return Err(bad_row(position, "has an id outside the vocabulary"));
            }
            end = ids.end + count;
            rows.push(Layout {
                values: ids.end..end,
                ids: Some(ids),
                sum: 0.0,
            });
        }
        match data.as_ref().len() - end * 4 {
            0 => Self {
                data: Box::new(data),
                rows,
                tokens,
                vocab,
            }
            .checked(),
            extra => Err(Error::BadRows(format!("{extra} bytes follow the last row"))),
        }
    }

    fn checked(mut self) -> Result<Self> {
        if self.tokens.is_empty() {
            return Err(Error::BadRows("a proposal needs at least one token".into()));
        }
        check_tokens(&self.tokens, self.vocab).map_err(Error::BadRows)?;
        for (index, &token) in self.tokens.iter().enumerate() {
            let row = self.row(index);
            let sum: f64 = row
                .values
                .chunks(CHECK_CHUNK)
                .map(vector::checked_sum)
                .sum();
            if !sum.is_finite() {
                return Err(bad_row(
                    index + 1,
                    "has a value that is negative or not finite",
                ));
            }
            if (sum - 1.0).abs() > SUM_TOLERANCE {
                return Err(bad_row(index + 1, &format!("sums to {sum:.6}, not 1")));
            }
            if row.value(token as usize) <= 0.0 {
                return Err(bad_row(
                    index + 1,
                    &format!("gives its token {token} no mass"),
                ));
            }
            self.rows[index].sum = sum;
        }
        Ok(self)
    }

    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(super) fn vocab(&self) -> usize {
        self.vocab
    }

    pub(super) fn row(&self, index: usize) -> DraftRow<'_> {
        let (words, layout) = ((*self.data).as_ref().as_chunks().0, &self.rows[index]);
        DraftRow {
            ids: layout.ids.clone().map(|ids| &words[ids]),
            values: &words[layout.values.clone()],
            sum: layout.sum,
        }
    }
}

impl DraftRow<'_> {
    pub fn probability(&self, token: usize) -> f64 {
        f64::from(self.value(token)) / self.sum
    }

    fn value(&self, token: usize) -> f32 {
        let stored = self.values[self.entries(&(token..token + 1))].first();
        stored.map_or(0.0, |&value| f32::from_le_bytes(value))
    }

    fn entries(&self, tokens: &Range<usize>) -> Range<usize> {
        let Some(ids) = self.ids else {
            return tokens.clone();
        };
        let below = |token| ids.partition_point(|&id| number(id) < token);
        below(tokens.start)..below(tokens.end)
    }

    pub fn has_any(&self, tokens: &Range<usize>) -> bool {
        !self.entries(tokens).is_empty()
    }

    /// One value for each token of a block. A sparse row is spread out in `buffer`.
    pub fn values<'b>(
        &'b self,
        tokens: Range<usize>,
        buffer: &'b mut [Stored; BLOCK],
    ) -> &'b [Stored] {
        let Some(ids) = self.ids else {
            return &self.values[tokens];
        };
        buffer.fill([0; 4]);
        for entry in self.entries(&tokens) {
            buffer[number(ids[entry]) - tokens.start] = self.values[entry];
        }
        &buffer[..tokens.len()]
    }
}

/// Encodes one sparse row. `entries` must rise by id.
pub fn encode_sparse(entries: &[(u32, f32)]) -> Vec<u8> {
    let ids = entries.iter().map(|entry| entry.0);
    let values = entries.iter().map(|entry| entry.1.to_bits());
    let words = std::iter::once(entries.len() as u32)
        .chain(ids)
        .chain(values);
    words.flat_map(u32::to_le_bytes).collect()
}

fn number(word: Stored) -> usize {
    u32::from_le_bytes(word) as usize
}

fn bad_row(position: usize, cause: &str) -> Error {
    Error::BadRows(format!("row {position} {cause}"))
}

fn check_dense_size(size: u64, tokens: &[u32], vocab: usize) -> Result<()> {
    let (rows, expected) = (tokens.len(), tokens.len() as u128 * vocab as u128 * 4);
    if u128::from(size) != expected {
        let cause = format!("{rows} rows of {vocab} values take {expected} bytes, not {size}");
        return Err(Error::BadRows(cause));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::{Draws, Profile, rules};

    #[test]
    fn mapped_rows_decide_a_round_as_copied_ones_do() {
        let path = std::env::temp_dir().join(format!("sdcp-rows-{}", std::process::id()));
        // With 512 and 1024 the rows end where their last page does.
        for vocab in [1, 15, 17, 255, 257, 511, 512, 1024, 1025] {
            let tokens = vec![vocab as u32 - 1, 0];
            let bytes = (1.0 / vocab as f32).to_le_bytes().repeat(2 * vocab);
            std::fs::write(&path, &bytes).unwrap();
            let mapped = DraftRows::mapped(&path, tokens.clone(), vocab).unwrap();
            std::fs::remove_file(&path).unwrap();
            let copied = DraftRows::dense(bytes, tokens, vocab).unwrap();
            let logits: Vec<_> = (0..3 * vocab).map(|i| (i as f32).sin() * 3.0).collect();
            for seed in 0..20 {
                let draws = Draws::seeded(seed, &[0; 16], 1);
                let round = |rows| {
                    rules::speculative(&logits, vocab, Some(rows), &Profile::PLAIN, &draws).unwrap()
                };
                assert_eq!(round(&mapped), round(&copied));
            }
        }
    }
}
