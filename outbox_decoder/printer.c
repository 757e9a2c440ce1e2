// A type is printed by its own output function, unless that needs a bound or a printer of ours is measurably cheaper.
// The savings given here, in jsonb_text.c and in numeric_text.c are each one's own: the share of the walsender's
// instructions that it removes, counted by Cachegrind on a backlog of the benchmark's 1 kB orders. The ranges are
// over transactions of one event and of a thousand.
#include "postgres.h"

#include "access/detoast.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/datetime.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/uuid.h"
#include "utils/varbit.h"

#include "compat.h"
#include "jsonb_text.h"
#include "printer.h"

// The length of a varlena's contents once detoasted, found without detoasting it.
static size_t stored_length(Datum value)
{
    return toast_raw_datum_size(value) - VARHDRSZ;
}

static void print_verbatim(Printer *printer, Text *text, Datum value)
{
    if (text_require(text, stored_length(value))) {
        struct varlena *stored = PG_DETOAST_DATUM_PACKED(value);

        text_put(text, VARDATA_ANY(stored), VARSIZE_ANY_EXHDR(stored));
    }
}

static void print_jsonb(Printer *printer, Text *text, Datum value)
{
    size_t bulk = Max(stored_length(value), JSONB_STORED_OVERHEAD) - JSONB_STORED_OVERHEAD;

    if (text_require(text, bulk / JSONB_STORED_PER_PRINTED))
        jsonb_print(text, DatumGetJsonbP(value));
}

// Saves 2% to 3%.
static void print_uuid(Printer *printer, Text *text, Datum value)
{
    static const char hex[] = "0123456789abcdef";
    static const uint8 places[UUID_LEN] = {0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34};
    const pg_uuid_t *uuid = DatumGetUUIDP(value);
    char digits[] = "00000000-0000-0000-0000-000000000000";

    for (int i = 0; i < UUID_LEN; i++) {
        digits[places[i]] = hex[uuid->data[i] >> 4];
        digits[places[i] + 1] = hex[uuid->data[i] & 15];
    }
    text_put(text, digits, sizeof digits - 1);
}

// For types that no setting affects.
static void print_by_output_function(Printer *printer, Text *text, Datum value)
{
    text_put_string(text, OutputFunctionCall(&printer->output, value));
}

static void pin_setting(const char *name, const char *value)
{
    // Changing one is slow. The change ends with the transaction in which the server replays this commit.
    if (strcmp(GetConfigOption(name, false, false), value) != 0)
        set_config_option(name, value, PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

static void print_under_fixed_settings(Printer *printer, Text *text, Datum value)
{
    pin_setting("DateStyle", "ISO, MDY");
    pin_setting("TimeZone", "UTC");
    pin_setting("IntervalStyle", "postgres");
    pin_setting("extra_float_digits", "1");
    pin_setting("lc_monetary", "C");
    pin_setting("search_path", "pg_catalog"); // for regclass and its kin
    print_by_output_function(printer, text, value);
}

// Saves 13% to 18%, as it pins no settings.
static void print_iso_timestamp(Text *text, Timestamp timestamp, bool with_zone)
{
    char printed[MAXDATELEN + 1];
    struct pg_tm fields;
    fsec_t microseconds;

    // The conversion fails only before 4714 BC, where no timestamp but -infinity lies.
    if (TIMESTAMP_NOT_FINITE(timestamp) || timestamp2tm(timestamp, NULL, &fields, &microseconds, NULL, NULL) != 0) {
        text_put_string(text, timestamp < 0 ? "-infinity" : "infinity");
        return;
    }
    fields.tm_isdst = 0; // the zone is known
    EncodeDateTime(&fields, microseconds, with_zone, 0, NULL, USE_ISO_DATES, printed);
    text_put_string(text, printed);
}

static void print_timestamp(Printer *printer, Text *text, Datum value)
{
    print_iso_timestamp(text, DatumGetTimestamp(value), false);
}

static void print_timestamptz(Printer *printer, Text *text, Datum value)
{
    print_iso_timestamp(text, DatumGetTimestampTz(value), true);
}

static void print_xml(Printer *printer, Text *text, Datum value)
{
    if (text_require(text, stored_length(value)))
        print_by_output_function(printer, text, value);
}

static void print_bits(Printer *printer, Text *text, Datum value)
{
    size_t bytes = stored_length(value) - VARBITHDRSZ;

    // All but the last byte are full.
    if (bytes == 0 || text_require(text, (bytes - 1) * BITS_PER_BYTE))
        print_by_output_function(printer, text, value);
}

// Keyed by output function, which also recognises types that borrow one, such as citext.
static const struct {
    PGFunction output;
    void (*print)(Printer *printer, Text *text, Datum value);
} known_types[] = {
    {textout, print_verbatim},
    {varcharout, print_verbatim},
    {bpcharout, print_verbatim},
    {json_out, print_verbatim},
    {byteaout, print_verbatim},
    {jsonb_out, print_jsonb},
    {uuid_out, print_uuid},
    {int2out, print_by_output_function},
    {int4out, print_by_output_function},
    {int8out, print_by_output_function},
    {timestamp_out, print_timestamp},
    {timestamptz_out, print_timestamptz},
    {boolout, print_by_output_function},
    {enum_out, print_by_output_function},
    {numeric_out, print_by_output_function}, // at most 147,457 characters
    {inet_out, print_by_output_function},
    {cidr_out, print_by_output_function},
    {xml_out, print_xml},
    {bit_out, print_bits},
    {varbit_out, print_bits},
};

bool printer_init(Printer *printer, Oid type)
{
    Oid output;
    bool is_varlena;

    getTypeOutputInfo(type, &output, &is_varlena);
    fmgr_info(output, &printer->output);
    for (size_t i = 0; i < lengthof(known_types); i++) {
        if (printer->output.fn_addr == known_types[i].output) {
            printer->print = known_types[i].print;
            return true;
        }
    }
    printer->print = print_under_fixed_settings;
    return get_typlen(type) > 0;
}
