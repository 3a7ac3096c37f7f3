//! Parts of the table. A member notes in which of them it has ever had something, so that news of
//! it costs a look at those and not at the whole table. Exact lists would take room in every entry.

/// The entries in a block. Few in a checked build, so that the simulator's tables have many blocks.
const ENTRIES: usize = if cfg!(debug_assertions) { 2 } else { 1024 };

/// Numbers the blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block(pub usize);

impl Block {
    #[inline]
    pub fn of(position: usize) -> Self {
        Self(position / ENTRIES)
    }

    #[inline]
    fn word_and_bit(self) -> (usize, u64) {
        (self.0 / 64, 1 << (self.0 % 64))
    }
}

/// A set of blocks.
#[derive(Clone, Debug, Default)]
pub struct Blocks(Vec<u64>);

impl Blocks {
    #[inline]
    pub fn insert(&mut self, block: Block) {
        let (word, bit) = block.word_and_bit();
        match self.0.get_mut(word) {
            Some(word) => *word |= bit,
            None => self.insert_beyond(block),
        }
    }

    #[cold]
    fn insert_beyond(&mut self, block: Block) {
        let (word, bit) = block.word_and_bit();
        self.0.resize(word, 0);
        self.0.push(bit);
    }

    pub fn remove(&mut self, block: Block) {
        let (word, bit) = block.word_and_bit();
        self.0.get_mut(word).into_iter().for_each(|word| *word &= !bit);
    }

    #[inline]
    pub fn contains(&self, block: Block) -> bool {
        let (word, bit) = block.word_and_bit();
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }

    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    pub fn within(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(word, other)| word & other).collect())
    }

    /// The highest one that is not above `block`.
    #[inline]
    fn at_or_below(&self, block: Block) -> Option<Block> {
        let (top, bit) = block.word_and_bit();
        self.0.iter().enumerate().take(top + 1).rev().find_map(|(index, &word)| {
            let word = if index == top { word & (bit | (bit - 1)) } else { word };
            Some(Block(index * 64 + word.checked_ilog2()? as usize))
        })
    }
}

/// Goes down through the positions in some blocks, while the table changes.
#[derive(Default)]
pub struct Walk {
    /// Those that it has not finished.
    blocks: Blocks,
    /// The positions below this one are still to do.
    cursor: usize,
}

impl Walk {
    /// Takes these blocks on as well, from the top.
    pub fn add(&mut self, blocks: &Blocks) {
        self.blocks.add(blocks);
        self.cursor = usize::MAX;
    }

    pub fn is_over(&self) -> bool {
        self.cursor == 0
    }

    /// The next position in a table of `len` entries.
    #[inline]
    pub fn next(&mut self, len: usize) -> Option<usize> {
        let top = self.cursor.min(len).checked_sub(1);
        let Some((top, block)) =
            top.and_then(|it| Some((it, self.blocks.at_or_below(Block::of(it))?)))
        else {
            self.blocks.0.clear();
            self.cursor = 0;
            return None;
        };
        self.cursor = top.min((block.0 + 1) * ENTRIES - 1);
        if self.cursor.is_multiple_of(ENTRIES) {
            self.blocks.remove(block);
        }
        Some(self.cursor)
    }

    /// An entry moves only downwards, so one that is still to do stays ahead of the walk.
    pub fn follow(&mut self, from: Block, to: Block) {
        if self.blocks.contains(from) {
            self.blocks.insert(to);
        }
    }
}

/// Counts some kind of lock by block, to know exactly which blocks have any.
#[derive(Default)]
pub struct Census {
    counts: Vec<u16>,
    blocks: Blocks,
}

impl Census {
    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    pub fn add(&mut self, block: Block) {
        self.counts.resize(self.counts.len().max(block.0 + 1), 0);
        self.counts[block.0] += 1;
        self.blocks.insert(block);
    }

    pub fn remove(&mut self, block: Block) {
        self.counts[block.0] = self.counts[block.0].checked_sub(1).expect("it was added");
        if self.counts[block.0] == 0 {
            self.blocks.remove(block);
        }
    }
}
