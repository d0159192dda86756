//! Meaningless text of a given length in tokens, to stand for a prompt.

/// Sixty-four words of four bytes, each one token in common vocabularies.
const WORDS: &[u8; 256] = b" the and for are but not you all any can had her was one our out \
day get has him his how man new now old see two way who boy did its let put say she too use red \
big car dog eat far fun got hat hot job key law map net oil pay run sea sit sun ten top war yes";

/// One seed for each block. Equal seeds give equal words, and none needs escaping in JSON.
pub(super) fn filler(tokens: u32, block_tokens: u32, seeds: &[u64]) -> Vec<u8> {
    let (words, _) = WORDS.as_chunks::<4>();
    let mut text = vec![[0; 4]; tokens as usize];
    for (block, &seed) in text.chunks_mut(block_tokens as usize).zip(seeds) {
        let mut random = fastrand::Rng::with_seed(seed);
        for phrase in block.chunks_mut(8) {
            for (word, pick) in phrase.iter_mut().zip(random.u64(..).to_le_bytes()) {
                *word = words[usize::from(pick) % words.len()];
            }
        }
    }
    text.into_flattened()
}
