// Linux has no C library. This stands in for each of the standard headers that BearSSL includes.
#pragma once
#include <linux/limits.h>
#include <linux/string.h>
#include <linux/types.h>

// BearSSL has constant-time functions of these names.
#undef MIN
#undef MAX
