#include "formats/pieces/format.h"

#include "formats/mxfp4/abi.h"

namespace pytk::mxfp4 {
namespace {

const PieceFormat formats[] = {PieceFormat(wide), PieceFormat(fp8)};

}  // namespace
}  // namespace pytk::mxfp4
