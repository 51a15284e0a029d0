// How a function is declared whose definition a header includes, unless the program links hmoe::compiled.
#pragma once

#ifdef HMOE_COMPILED
#define HMOE_DETAIL_INLINE
#else
#define HMOE_DETAIL_INLINE inline
#endif
