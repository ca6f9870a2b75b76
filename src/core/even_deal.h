// A plan in closed form, for calls whose tiles all cost the same. It needs no planner and no memory.
//
//   team 0   | unit 0       | unit 3       | 6      |
//   team 1   | unit 1       | unit 4       | 6  | 7 |
//   team 2   | unit 2       | unit 5       | 7      |
//
// Units that fill a round are taken whole. The rest are laid end to end, and cut into equal shares.
#pragma once

#include "core/portable.h"
#include "core/work_item.h"

namespace foveal::core {

/// A unit is one tile for each of a team's members. Tiles are numbered by request, band of rows, KV head and
/// row member.
struct EvenDeal {
  Divisor members;
  Divisor row_members;
  Divisor kv_heads;
  Divisor request_tiles;
  Divisor unit_blocks;  ///< In the line. The last may lie past the keys, so that all units are cut alike.
  Divisor share;        ///< In blocks; at most a unit.
  int teams = 0;
  int rounds = 0;
  int line_blocks = 0;
  int rows = 0;  ///< Of a request's KV head.
  int tile_rows = 0;
  int first_key = 0;
  int key_block = 0;

  FOVEAL_HD int count_items(int worker) const {
    const Range own = share_of(members.quotient(worker));
    return rounds +
           (own.empty() ? 0 : unit_blocks.quotient(own.end - 1) - unit_blocks.quotient(own.begin) + 1);
  }

  FOVEAL_HD WorkItem item(int worker, int index) const {
    const int team = members.quotient(worker);
    const int member = members.remainder(worker);
    const Range own = share_of(team);
    const bool is_in_line = index >= rounds;
    const int position = unit_blocks.quotient(own.begin) + greater(index - rounds, 0);
    const MergeItem tile =
        tile_at(is_in_line ? rounds * teams + position : index * teams + team, position, member);
    const int start = position * unit_blocks.value();
    const int piece = team - share.quotient(start);
    const bool is_split = is_in_line & (tile.pieces > 1);
    const Range blocks{is_split ? greater(own.begin - start, 0) : 0,
                       is_split ? lesser(own.end - start, unit_blocks.value()) : unit_blocks.value()};
    return {.request = tile.request,
            .kv_head = static_cast<int16_t>(tile.kv_head),
            .is_first_piece = blocks.begin == 0,
            .is_last_piece = blocks.end == unit_blocks.value(),
            .rows = tile.rows,
            .keys = {first_key + blocks.begin * key_block, first_key + blocks.end * key_block},
            .partial_row = is_split ? tile.partial_row + piece * tile.rows.size() : kWhole};
  }

  /// Of the `index`th tile in the line. Where there are merges at all, each has one.
  FOVEAL_HD MergeItem merge(int index) const {
    const int position = members.quotient(index);
    return tile_at(rounds * teams + position, position, members.remainder(index));
  }

 private:
  FOVEAL_HD Range share_of(int team) const {
    return {team * share.value(), lesser((team + 1) * share.value(), line_blocks)};
  }

  /// With the pieces that it has if it is at `position` of the line.
  FOVEAL_HD MergeItem tile_at(int unit, int position, int member) const {
    const int tile = unit * members.value() + member;
    const int within = request_tiles.remainder(tile);
    const int band_and_head = row_members.quotient(within);
    const int first_row =
        (kv_heads.quotient(band_and_head) * row_members.value() + row_members.remainder(within)) * tile_rows;
    const int first_team = share.quotient(position * unit_blocks.value());
    const int last_team = share.quotient((position + 1) * unit_blocks.value() - 1);
    return {request_tiles.quotient(tile),
            kv_heads.remainder(band_and_head),
            {first_row, lesser(first_row + tile_rows, rows)},
            last_team - first_team + 1,
            first_partial_row(teams, first_team, member, tile_rows)};
  }
};

}  // namespace foveal::core
