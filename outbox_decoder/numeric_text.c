// Reads the short stored form, which holds every number of up to 63 decimals and 256 whole digits. It cannot change,
// as pg_upgrade keeps data files. After a 16-bit header come 16-bit groups of four decimal digits. The first group
// counts 10000^weight, and zero groups at either end are left out.
//
// With about 25 numbers in a payload this saves 7% to 10% over numeric_out (see printer.c).
#include "postgres.h"

#include "utils/builtins.h"

#include "compat.h"
#include "numeric_text.h"

#define FORM_MASK 0xC000
#define SHORT_FORM 0x8000
#define IS_NEGATIVE(header) (((header)&0x2000) != 0)
#define DECIMALS(header) (((header) >> 7) & 0x3F)
#define WEIGHT(header) (((header)&0x3F) - ((header)&0x40))
#define GROUP_DIGITS 4
#define MOST_GROUPS (64 + 16)

static void print_any_form(Text *text, const struct varlena *number)
{
    char *printed = DatumGetCString(DirectFunctionCall1(numeric_out, PointerGetDatum(number)));

    text_put_string(text, printed);
    pfree(printed);
}

// Writes the groups from index `first` to `last`, of which those outside the stored `count` are zero.
static char *write_groups(char *at, const uint16 *groups, int count, int first, int last)
{
    for (int i = first; i <= last; i++) {
        unsigned group = i >= 0 && i < count ? groups[i] : 0;

        *at++ = (char)('0' + group / 1000);
        *at++ = (char)('0' + group / 100 % 10);
        *at++ = (char)('0' + group / 10 % 10);
        *at++ = (char)('0' + group % 10);
    }
    return at;
}

static void print_short_form(Text *text, int header, const uint16 *groups, int count)
{
    char buffer[MOST_GROUPS * GROUP_DIGITS + sizeof "-."];
    int weight = WEIGHT(header);
    int decimals = DECIMALS(header);
    char *start = buffer + 1;
    char *end = weight < 0 ? write_groups(start, groups, 0, 0, 0) : write_groups(start, groups, count, 0, weight);

    while (start + 1 < end && *start == '0')
        start++;
    if (IS_NEGATIVE(header))
        *--start = '-';
    if (decimals > 0) {
        *end++ = '.';
        write_groups(end, groups, count, weight + 1, weight + (decimals + GROUP_DIGITS - 1) / GROUP_DIGITS);
        end += decimals;
    }
    text_put(text, start, end - start);
}

void numeric_print(Text *text, const struct varlena *number)
{
    const uint16 *words = (const uint16 *)VARDATA(number);

    if (VARATT_IS_4B_U(number) && (words[0] & FORM_MASK) == SHORT_FORM)
        print_short_form(text, words[0], words + 1, (int)(VARSIZE_ANY_EXHDR(number) / sizeof *words) - 1);
    else
        print_any_form(text, number);
}
