/* CUDA 13's runtime package leaves this header to the compiler's. Host code needs nothing of it. */
#pragma once
