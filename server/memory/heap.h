#pragma once

namespace attnd {

// Makes malloc keep up to 192 MiB that was freed. By default it returns gRPC's buffers to the
// system after each message, and takes a page fault for every 4 KiB of the next. Does nothing, and
// returns false, where the environment tunes malloc. To be called before any thread starts.
bool KeepFreedHeap();

}  // namespace attnd
