// What the 4-bit formats have in common: two codes to a byte, decoded to 16 bits.
#pragma once

namespace pytk {

// The codes that fill one slab once they are decoded.
inline constexpr int slab_codes = 64;

// Prepacked weights come in pieces of one warp's 16 rows by one slab.
inline constexpr int piece_rows = 16, piece_code_bytes = piece_rows * slab_codes / 2;

}  // namespace pytk
