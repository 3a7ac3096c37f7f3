//! The checker: what has been written, and so what a read may return.
//!
//! A write stamps each of its sectors with its number. A read may find any write that is not
//! *superseded*: over before another began that was acknowledged before the read began. That is a
//! disk's promise. Writes that overlap in time may land in either order, and one that was never
//! answered may land or not, but not after its node is gone.

use std::ops::Range;

use anyhow::{Context, ensure};

pub const SECTOR_BYTES: usize = 512;

pub type Sectors = Range<usize>;

/// Writes are numbered as they begin, which makes the numbers a clock. Number 0 is the zeros of a
/// new volume.
type Number = usize;

pub struct Ledger {
    /// By write, the last write that had begun when it was over.
    ends: Vec<Option<Number>>,
    /// By sector, the last to begin of its acknowledged writes.
    floors: Vec<Number>,
}

pub struct Write {
    number: Number,
    sectors: Sectors,
}

pub struct Read {
    sectors: Sectors,
    floors: Vec<Number>,
}

impl Write {
    pub fn data(&self) -> Vec<u8> {
        self.sectors.clone().map(|sector| stamp(self.number, sector)).collect::<Vec<_>>().concat()
    }
}

impl Ledger {
    pub fn new(sectors: usize) -> Self {
        Self { ends: vec![Some(0)], floors: vec![0; sectors] }
    }

    pub fn begin_write(&mut self, sectors: Sectors) -> Write {
        self.ends.push(None);
        Write { number: self.ends.len() - 1, sectors }
    }

    pub fn acknowledge(&mut self, write: Write) {
        for floor in &mut self.floors[write.sectors.clone()] {
            *floor = write.number.max(*floor);
        }
        self.end(write);
    }

    /// The write is over, whether it landed or not.
    pub fn end(&mut self, write: Write) {
        self.ends[write.number] = Some(self.ends.len() - 1);
    }

    pub fn begin_read(&self, sectors: Sectors) -> Read {
        Read { floors: self.floors[sectors.clone()].to_vec(), sectors }
    }

    pub fn check(&self, read: Read, data: &[u8]) -> anyhow::Result<()> {
        ensure!(data.len() == read.sectors.len() * SECTOR_BYTES, "{} bytes were read", data.len());
        for ((sector, floor), found) in read.sectors.zip(read.floors).zip(data.chunks(SECTOR_BYTES))
        {
            let number = Number::from_le_bytes(*found.first_chunk().expect("a whole sector"));
            let end = self.ends.get(number).filter(|_| found == stamp(number, sector));
            let end =
                end.with_context(|| format!("sector {sector} holds what nobody wrote there"))?;
            ensure!(
                end.is_none_or(|end| end >= floor),
                "sector {sector} has lost acknowledged write {floor}: it holds write {number}"
            );
        }
        Ok(())
    }
}

fn stamp(number: Number, sector: usize) -> Vec<u8> {
    let words = if number == 0 { [0, 0] } else { [number, sector] }.map(usize::to_le_bytes);
    words.as_flattened().repeat(SECTOR_BYTES / size_of_val(&words))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the first writes a read of sector 0 may find now.
    fn allowed(ledger: &Ledger) -> Vec<Number> {
        (0..9).filter(|&it| ledger.check(ledger.begin_read(0..1), &stamp(it, 0)).is_ok()).collect()
    }

    #[test]
    fn only_an_acknowledged_write_supersedes_and_only_what_was_over() {
        let mut ledger = Ledger::new(1);
        let (first, second) = (ledger.begin_write(0..1), ledger.begin_write(0..1));
        assert_eq!(allowed(&ledger), [0, 1, 2]);
        ledger.acknowledge(second);
        ledger.acknowledge(first);
        assert_eq!(allowed(&ledger), [1, 2]);

        let unanswered = ledger.begin_write(0..1);
        ledger.end(unanswered);
        assert_eq!(allowed(&ledger), [1, 2, 3]);

        let (earlier_read, last) = (ledger.begin_read(0..1), ledger.begin_write(0..1));
        ledger.acknowledge(last);
        assert_eq!(allowed(&ledger), [4]);
        ledger.check(earlier_read, &stamp(1, 0)).unwrap();
    }

    #[test]
    fn torn_misplaced_and_missing_sectors_are_caught() {
        let mut ledger = Ledger::new(2);
        let good = ledger.begin_write(0..2).data();
        let check = |data: &[u8]| ledger.check(ledger.begin_read(0..2), data).is_ok();
        assert!(check(&good));
        assert!(!check(&[&good[..1000], &[0; 24]].concat()));
        assert!(!check(&good[..SECTOR_BYTES].repeat(2)));
        assert!(!check(&good[..SECTOR_BYTES]));
    }
}
