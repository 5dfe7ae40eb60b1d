//! A set of integers that finds a member's neighbours quickly.

/// A growable bitmap with one summary bit per word, so that a search skips 4096 absent members a step.
#[derive(Debug, Default)]
pub(crate) struct BitSet {
    words: Vec<u64>,
    summary: Vec<u64>,
}

impl BitSet {
    /// The set `0..len`.
    pub(crate) fn full(len: usize) -> Self {
        let words = ones(len);
        Self { summary: ones(words.len()), words }
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, member: usize) {
        let word = member / 64;
        if word >= self.words.len() {
            self.grow(word);
        }
        self.words[word] |= 1 << (member % 64);
        self.summary[word / 64] |= 1 << (word % 64);
    }

    /// Adds members to a set that has had them before. Those of one word take one write.
    #[inline(always)]
    pub(crate) fn restore(&mut self, members: impl Iterator<Item = usize>) {
        let mut flush = |(word, bits): (usize, u64)| {
            self.words[word] |= bits;
            self.summary[word / 64] |= 1 << (word % 64);
        };
        let merge = |(word, bits), (next, bit)| match next == word {
            true => (word, bits | bit),
            false => (flush((word, bits)), (next, bit)).1,
        };
        let last = members.map(|it| (it / 64, 1 << (it % 64))).reduce(merge);
        last.into_iter().for_each(flush);
    }

    #[cold]
    fn grow(&mut self, word: usize) {
        super::Headroom::insist(2 * word * size_of::<u64>());
        self.words.resize(word + 1, 0);
        self.summary.resize(word / 64 + 1, 0);
    }

    /// Removes a member of the set.
    #[inline(always)]
    pub(crate) fn remove(&mut self, member: usize) {
        let word = member / 64;
        self.words[word] &= !(1 << (member % 64));
        if self.words[word] == 0 {
            self.summary[word / 64] &= !(1 << (word % 64));
        }
    }

    /// Removes up to `count` of the smallest members, and passes each to `sink`.
    #[inline]
    pub(crate) fn take_smallest(&mut self, mut count: usize, mut sink: impl FnMut(usize)) {
        while count > 0
            && let Some(word) = next_in(&self.summary, 0)
        {
            let mut bits = self.words[word];
            while bits != 0 && count > 0 {
                sink(word * 64 + bits.trailing_zeros() as usize);
                bits &= bits - 1;
                count -= 1;
            }
            self.words[word] = bits;
            if bits == 0 {
                self.summary[word / 64] &= !(1 << (word % 64));
            }
        }
    }

    /// The smallest member that is at least `from`.
    #[inline(always)]
    pub(crate) fn next(&self, from: usize) -> Option<usize> {
        let above = self.words.get(from / 64)? >> (from % 64);
        if above != 0 {
            return Some(from + above.trailing_zeros() as usize);
        }
        let word = next_in(&self.summary, from / 64 + 1)?;
        Some(word * 64 + self.words[word].trailing_zeros() as usize)
    }

    /// The largest member that is at most `from`.
    pub(crate) fn previous(&self, from: usize) -> Option<usize> {
        let from = from.min((self.words.len() * 64).checked_sub(1)?);
        let below = self.words[from / 64] << (63 - from % 64);
        if below != 0 {
            return Some(from - below.leading_zeros() as usize);
        }
        let word = previous_in(&self.summary, (from / 64).checked_sub(1)?)?;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        (self.words.capacity() + self.summary.capacity()) * size_of::<u64>()
    }
}

fn ones(len: usize) -> Vec<u64> {
    (0..len).step_by(64).map(|first| u64::MAX >> (64 - (len - first).min(64))).collect()
}

#[inline]
fn next_in(words: &[u64], from: usize) -> Option<usize> {
    let mut index = from / 64;
    let mut bits = words.get(index)? & (u64::MAX << (from % 64));
    while bits == 0 {
        index += 1;
        bits = *words.get(index)?;
    }
    Some(index * 64 + bits.trailing_zeros() as usize)
}

fn previous_in(words: &[u64], from: usize) -> Option<usize> {
    let mut index = from / 64;
    let mut bits = words[index] & (u64::MAX >> (63 - from % 64));
    while bits == 0 {
        index = index.checked_sub(1)?;
        bits = words[index];
    }
    Some(index * 64 + bits.ilog2() as usize)
}

#[cfg(test)]
mod tests {
    use super::BitSet;

    #[test]
    fn finds_neighbours_across_words_and_summary_words() {
        let members = [0, 63, 64, 4095, 4096, 20_000];
        let mut set = BitSet::default();
        assert_eq!((set.next(0), set.previous(9)), (None, None));
        members.iter().chain(&[9000]).for_each(|&member| set.insert(member));
        set.remove(9000);
        for from in 0..21_000 {
            assert_eq!(set.next(from), members.into_iter().find(|&m| m >= from));
            assert_eq!(set.previous(from), members.into_iter().rfind(|&m| m <= from));
        }
    }

    #[test]
    fn a_full_set_empties_in_order() {
        let (mut set, mut taken) = (BitSet::full(4200), Vec::new());
        set.take_smallest(70, |member| taken.push(member));
        assert_eq!(set.next(0), Some(70));
        set.take_smallest(usize::MAX, |member| taken.push(member));
        assert!(taken.into_iter().eq(0..4200));
    }
}
